"""Methods that generate patterns. They see surrogates and victims, but no device or session directory."""
