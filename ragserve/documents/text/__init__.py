"""Files that are text in some encoding: plain, CSV, JSON, XML, Markdown, notebooks, HTML and books of HTML."""
