"""Learning a system's outputs from its inputs."""
