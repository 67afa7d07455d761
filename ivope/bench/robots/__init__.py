"""The MuJoCo benchmark: logs of walking robots, and checkpoints to choose among."""
