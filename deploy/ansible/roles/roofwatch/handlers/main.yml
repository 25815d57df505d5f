---
- name: Restart the daemon
  ansible.builtin.systemd:
    name: roofwatch-daemon
    state: restarted
  when: ansible_facts.service_mgr == "systemd"

- name: Restart the collector
  ansible.builtin.systemd:
    name: roofwatch-collector
    state: restarted
  when: ansible_facts.service_mgr == "systemd"
