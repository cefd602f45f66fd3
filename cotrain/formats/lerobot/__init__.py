"""LeRobot v2.0, v2.1 and v3.0, with or without the files that GEAR adds."""
