"""What the readers of marked-up formats share: archives, their trees, the flow of paragraphs and cells, and marks."""
