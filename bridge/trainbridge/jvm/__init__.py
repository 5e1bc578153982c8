"""The bridge to Java: the launcher, and the endpoint that serves the Java library."""
