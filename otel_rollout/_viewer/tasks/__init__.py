"""Work that is too long, too large or too little trusted for the server. Each task runs in a process of its own."""
