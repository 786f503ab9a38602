"""Acting, and adapting within a trial."""
