"""What is made from the results: the page, its charts, and the developers' table of targets."""
