"""Work on a site from a laptop: stage what a spec needs, and run batchyard there over ssh."""
