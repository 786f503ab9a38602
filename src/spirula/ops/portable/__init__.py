"""The ops as fast as plain torch allows, for devices and shapes that have no kernel."""
