"""What each pass computes, and who holds each page. It is arithmetic on plain numbers, and moves no data."""
