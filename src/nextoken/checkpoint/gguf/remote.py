"""A file on the hub, read in ranges, so that its header can be checked before it is downloaded."""

from pathlib import Path

import numpy as np
from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from nextoken.arrays import Array
from nextoken.checkpoint.files import File


class HubFile(File):
    def __init__(self, repository: str, commit: str, name: str) -> None:
        self.path = Path(repository, name)
        self._url = hf_hub_url(repository, name, revision=commit)
        self.size = get_hf_file_metadata(self._url).size or 0

    def read_runs(self, offset: int, size: int, count: int, stride: int) -> Array:
        assert count == 1 or size == stride, "only adjoining runs are read from the hub"
        return np.frombuffer(self._range(offset, offset + size * count), np.uint8).reshape(count, size)

    def _range(self, start: int, stop: int) -> bytearray:
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with get_session().stream("GET", self._url, headers=headers, timeout=HF_HUB_DOWNLOAD_TIMEOUT) as response:
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0  # a mirror may send the whole file
            for chunk in response.iter_bytes():
                data += chunk[max(start - at, 0) : stop - at]
                at += len(chunk)
                if at >= stop:
                    return data
        raise ConnectionError(f"the hub sent only part of {self.path.name}")
