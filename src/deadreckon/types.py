"""Names for the plain data that passes between layers. Importing them loads no library."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Json: TypeAlias = "bool | int | float | str | list[Json] | dict[str, Json] | None"
"""A value that was parsed from a file, or is ready to be written to one."""

Record: TypeAlias = dict[str, Any]
"""A JSON object whose keys a format fixes, such as a summary or a manifest."""

Settings: TypeAlias = Mapping[str, Any]
"""Values by the names of settings. Groups nest, or their names are joined by dots."""

Spec: TypeAlias = Mapping[str, Any]
"""What an environment or a data set decides about a policy, such as its spaces, as JSON."""

StateDict: TypeAlias = dict[str, Any]
"""What `state_dict` returns and `load_state_dict` takes."""

Values: TypeAlias = Mapping[str, Any]
"""Named numbers or scalar tensors, and perhaps media, as `Run.log` takes them."""
