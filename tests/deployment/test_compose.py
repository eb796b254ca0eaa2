"""The Compose file and the image store each deployment's data in its own volumes."""

import re
from pathlib import Path

import yaml

REPOSITORY_ROOT = Path(__file__).parents[2]


def test_compose_project_name_has_no_default():
    compose = yaml.safe_load((REPOSITORY_ROOT / "docker-compose.yml").read_text())
    required_variable = re.fullmatch(r"\$\{(\w+):\?([^}]+)\}", compose["name"])
    assert required_variable is not None
    variable_name, error_message = required_variable.groups()
    assert f"{variable_name}=kernmill " in error_message  # Keeps the volumes of releases to 0.4.0.
    # A volume with an explicit `name` would not get the project's prefix.
    assert not any(compose["volumes"].values())


def test_image_declares_its_data_directory_as_a_volume():
    dockerfile = (REPOSITORY_ROOT / "Dockerfile").read_text()
    data_directory = re.search(r"KERNMILL_DATA_DIR=(\S+)", dockerfile)[1]
    assert f"VOLUME {data_directory}" in dockerfile.splitlines()
