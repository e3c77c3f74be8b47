"""What each page shows, as plain data from the index. The server and the report both ask these."""
