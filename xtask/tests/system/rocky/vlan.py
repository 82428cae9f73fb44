#!/usr/bin/python3 -B
"""A profile's script. Fails the bake unless the image's own cloud-init writes a VLAN with its id."""

import re
import sys
import tempfile
from pathlib import Path

from cloudinit import stages
from cloudinit.net import network_state

config = {"version": 2, "ethernets": {"eth0": {}}, "vlans": {"storage0": {"id": 42, "link": "eth0"}}}
renderer = stages.Init().distro.network_renderer
with tempfile.TemporaryDirectory() as folder:
    renderer.render_network_state(network_state.parse_net_config_data(config), target=folder)
    written = "".join(path.read_text() for path in Path(folder).rglob("*") if path.is_file())
if not re.search(r"(?im)^(vlan_)?id=42$", written):
    sys.exit(f"{renderer.__module__} wrote no id for the VLAN:\n{written}")
