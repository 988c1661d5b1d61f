"""The `nereid` command. Its clients work with the plain install, which has no torch."""
