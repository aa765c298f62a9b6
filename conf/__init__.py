"""The config tree. Installed, it is `iarap.conf`."""
