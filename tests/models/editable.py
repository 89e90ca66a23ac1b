"""A checkpoint as a dictionary of config keys and one of numpy arrays."""

import json
import shutil

import numpy as np
from safetensors import deserialize
from safetensors.numpy import save_file

TYPES = {"F32": np.float32, "I64": np.int64, "I32": np.int32, "U32": np.uint32, "BOOL": np.bool_, "BF16": np.uint16}


def read_tensors(file):
    tensors = {}
    for name, tensor in deserialize(file.read_bytes()):
        values = np.frombuffer(tensor["data"], TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        tensors[name] = (values.astype(np.uint32) << 16).view(np.float32) if tensor["dtype"] == "BF16" else values
    return tensors


class Checkpoint:
    def __init__(self, source, folder):
        self.source = source
        self.folder = folder
        self.config = json.loads((source / "config.json").read_text())
        self.tensors = read_tensors(source / "model.safetensors")

    def set(self, changes):
        """Keys may be dotted paths. `...` removes one."""
        for path, value in changes.items():
            *parents, key = path.split(".")
            holder = self.config
            for parent in parents:
                holder = holder[parent]
            if value is ...:
                del holder[key]
            else:
                holder[key] = value
        return self

    def rename(self, old, new):
        self.tensors = {name.replace(old, new): values for name, values in self.tensors.items()}
        return self

    def write(self):
        shutil.copytree(self.source, self.folder, ignore=shutil.ignore_patterns("model.safetensors*"))
        (self.folder / "config.json").write_text(json.dumps(self.config))
        save_file({name: values.copy() for name, values in self.tensors.items()}, self.folder / "model.safetensors")
        return self.folder
