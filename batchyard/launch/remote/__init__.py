"""Work on a site from a laptop: carry over what a spec needs, and run batchyard there."""
