"""What the readers of marked-up formats share: archives of XML, the flow of paragraphs and cells, marks and numbers."""
