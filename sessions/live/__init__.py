"""The live page. A run publishes its status in the session directory, and a server reads only that directory."""
