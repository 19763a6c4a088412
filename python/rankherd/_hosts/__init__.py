"""These modules run a user's Python code, such as a reward, in a child process of a job."""
