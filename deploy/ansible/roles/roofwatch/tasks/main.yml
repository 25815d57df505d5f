---
- name: Install from the repositories
  ansible.builtin.package:
    name: roofwatch
  when: roofwatch_package | length == 0

- name: Install from a file
  when: roofwatch_package | length > 0
  vars:
    roofwatch_copy: /var/cache/roofwatch/{{ roofwatch_package | basename }}
  block:
    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ roofwatch_package }}"
        dest: /var/cache/roofwatch/
        mode: "0644"
    - name: Install the deb
      ansible.builtin.apt:
        deb: "{{ roofwatch_copy }}"
      when: roofwatch_package.endswith(".deb")
    - name: Install the rpm
      ansible.builtin.dnf:
        name: "{{ roofwatch_copy }}"
        disable_gpg_check: true
      when: roofwatch_package.endswith(".rpm")

- name: Set up the collector
  ansible.builtin.template:
    src: collector.env.j2
    dest: /etc/roofwatch/collector.env
    mode: "0600"
  diff: false
  when: roofwatch_run_collector
  notify: Restart the collector

- name: Run the collector
  ansible.builtin.systemd:
    name: roofwatch-collector
    enabled: true
    state: started
  when: roofwatch_run_collector and ansible_facts.service_mgr == "systemd"

- name: Set up the daemon
  ansible.builtin.include_tasks: daemon.yml
  when: roofwatch_run_daemon
