# reader.token and ca.pem come from the collector's data folder. On loopback, neither they nor https are needed.
rule_files: [rules.yml]

scrape_configs:
  - job_name: roofwatch
    scheme: https
    authorization: { credentials_file: reader.token }
    # Each collector's certificate has this name, whatever it is called in DNS.
    tls_config: { ca_file: ca.pem, server_name: localhost }
    static_configs:
      - targets: ["collector:7420"]
