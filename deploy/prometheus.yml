scrape_configs:
  - job_name: rankherd
    scrape_interval: 15s
    scheme: https
    tls_config:
      ca_file: rankherd-head.pem
    authorization:
      # The view key, which cannot run code: rankherd dashboard | sed 's/.*key=//' >rankherd-view-key
      credentials_file: rankherd-view-key
    static_configs:
      - targets: ["head:7471"]
