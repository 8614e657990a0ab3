"""From a recording to a session: its streams, images and JSON files."""
