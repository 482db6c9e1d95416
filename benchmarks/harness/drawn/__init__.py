"""The survey's parts: what is drawn, its calls, how they are checked and timed, and the summary."""
