---
- name: Write the daemon's settings
  ansible.builtin.template:
    src: daemon.toml.j2
    dest: /etc/roofwatch/daemon.toml
    mode: "0644"
  notify: Restart the daemon

- name: Fetch the join token
  ansible.builtin.slurp:
    src: /var/lib/roofwatch-collector/join.token
  delegate_to: "{{ roofwatch_collector_host }}"
  register: roofwatch_fetched
  throttle: 8
  no_log: true
  when: roofwatch_join_token | length == 0

- name: Hand the join token to the daemon
  ansible.builtin.copy:
    content: "ROOFWATCH_JOIN_TOKEN={{ (roofwatch_join_token or roofwatch_fetched.content | b64decode) | trim }}\n"
    dest: /etc/roofwatch/daemon.env
    mode: "0600"
  no_log: true
  notify: Restart the daemon

- name: Run the daemon
  ansible.builtin.systemd:
    name: roofwatch-daemon
    enabled: true
    state: started
  when: ansible_facts.service_mgr == "systemd"
