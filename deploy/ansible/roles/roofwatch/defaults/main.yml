---
# The deb or rpm on the control machine. Without it, the package comes from the host's repositories.
roofwatch_package: ""

roofwatch_run_daemon: true
roofwatch_run_collector: false

# The inventory's name for the collector. Its join token is fetched from it, unless one is given.
roofwatch_collector_host: "{{ groups['roofwatch_collector'] | first }}"
roofwatch_collectors: ["https://{{ roofwatch_collector_host }}:7420"]
roofwatch_join_token: ""
roofwatch_labels: {}
# Further keys of daemon.toml, such as `interval: 30s`.
roofwatch_settings: {}

roofwatch_collector_flags: --listen 0.0.0.0:7420
# Variables for the collector, such as ROOFWATCH_STORE and PGPASSWORD.
roofwatch_collector_env: {}
