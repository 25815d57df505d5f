---
galaxy_info:
  role_name: roofwatch
  namespace: roofwatch
  author: The roofwatch authors
  description: Installs and sets up roofwatch's daemon and collector
  license: MIT OR Apache-2.0
  min_ansible_version: "2.14"
  platforms:
    - name: Debian
    - name: EL
dependencies: []
