"""Starting, finding, pinning and reading the traced process, and naming places in its code."""
