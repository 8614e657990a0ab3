"""The data of the HTML pages: `report`, `diff` and `calls`. `assets` makes a page of it."""
