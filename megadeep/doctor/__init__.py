"""What an installation and a cluster's links can do."""
