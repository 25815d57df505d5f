---
# ansible-playbook -i INVENTORY site.yml -e roofwatch_package=$PWD/roofwatch_0.1.0-1_amd64.deb
- name: Set up the collector
  hosts: roofwatch_collector
  become: true
  roles:
    - role: roofwatch
      roofwatch_run_collector: true
      roofwatch_run_daemon: false

- name: Set up the daemons
  hosts: roofwatch_daemons
  become: true
  roles:
    - role: roofwatch
