"""Copies a session cheaply, so that several sessions can share one set of samples."""

import shutil
from collections.abc import Callable
from pathlib import Path

from labrig.sessions.storage.directory import LOCK_FILE
from labrig.sessions.storage.metadata import SessionMetadata
from labrig.sessions.storage.store import SessionStore


def fork_session(source: SessionStore, directory: Path, update_metadata: Callable[[SessionMetadata], None]) -> None:
    """`directory` appears whole or not at all. Files in subdirectories never change, so they are hard links."""

    def copy_file(source_path: str, path: str) -> None:
        if Path(source_path).parent == source.root:
            shutil.copyfile(source_path, path)
            return
        try:
            Path(path).hardlink_to(source_path)
        except OSError:  # FAT and some network file systems have no links.
            shutil.copyfile(source_path, path)

    partial_directory = directory.with_name(f".{directory.name}.partial")
    shutil.rmtree(partial_directory, ignore_errors=True)
    shutil.copytree(source.root, partial_directory, ignore=shutil.ignore_patterns(LOCK_FILE), copy_function=copy_file)
    store = SessionStore(partial_directory)
    update_metadata(store.metadata)
    store.save_metadata()
    partial_directory.rename(directory)
