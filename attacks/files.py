"""The `files` method: scores patterns that were made elsewhere."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

lazy from torch import Tensor

from labrig.attacks.base import Attack
from labrig.attacks.goals import Goal
from labrig.attacks.registry import ATTACKS
from labrig.core.components import InputImage
from labrig.core.errors import InputError
from labrig.core.file_names import escape_undecodable
from labrig.core.image_files import find_images, list_images, list_subdirectories, read_pattern
from labrig.core.pose import Pose
from labrig.core.settings import InputPath, Settings
from labrig.victims.labels import find_class
lazy from labrig.attacks.context import AttackContext

INPUT_GROUP = "pattern files"
UNTARGETED_DIRECTORY = "untargeted"
MAX_FILE_COUNT = 5000
MAX_PATTERN_SIZE = 4096


class PatternFilesSettings(Settings):
    directory: InputPath = ""


class PatternFiles(Attack):
    """Images directly in `directory` are untargeted. The name of a subdirectory is the target of its images."""

    name = "files"
    Settings = PatternFilesSettings
    settings: PatternFilesSettings
    allows_any_pattern_size = True  # Resampling would alter an adversarial pattern, and the projector scales it anyway.

    def read_inputs(self, labels: Sequence[str]) -> Iterator[InputImage]:
        if not self.settings.directory and INPUT_GROUP in self.scope.inputs:
            return
        root = Path(self.settings.directory)
        for path in self._find_files():
            is_untargeted = path.parent == root or path.parent.name.lower() == UNTARGETED_DIRECTORY
            target = None if is_untargeted else find_class(path.parent.name, labels, f"files.directory: {path.parent}")
            image = read_pattern(path)
            height, width = image.shape[:2]
            if height != width or height > MAX_PATTERN_SIZE:
                raise InputError(
                    f"files.directory: {path} is {width}x{height}. A session's patterns and its grey reference are "
                    f"square, and at most {MAX_PATTERN_SIZE} px. Crop it, or capture it with `labrig sweep`."
                )
            yield InputImage(INPUT_GROUP, image, escape_undecodable(path.relative_to(root).as_posix()), target)

    def get_goals(self) -> list[Goal]:
        return [
            Goal(stored.target, None, stored.artifact, self._get_method_name(stored.name), stored.name)
            for stored in self.scope.inputs.get(INPUT_GROUP, ())
        ]

    def count_patterns(self) -> int:
        return len(self.scope.inputs.get(INPUT_GROUP) or self._find_files())

    def get_surrogate_poses(self) -> Sequence[Pose]:
        return ()

    def get_victim_groups(self) -> list[tuple[str, ...]]:
        return [()]

    def generate_patterns(self, context: AttackContext, goals: list[Goal]) -> list[Tensor]:
        return [context.load_images([str(goal.input_image)])[0] for goal in goals]

    def _find_files(self) -> list[Path]:
        if not self.settings.directory:
            raise InputError("files.directory: missing. Add it to the plan's [files] table.")
        root = Path(self.settings.directory)
        paths = find_images(root)
        for subdirectory in list_subdirectories(root):
            if nested := list_subdirectories(subdirectory):
                raise InputError(f"files.directory: {nested[0]} is nested too deeply. Move its images up one level.")
            paths += find_images(subdirectory)
        if len(paths) > MAX_FILE_COUNT:
            raise InputError(f"files.directory: {root} has more than the limit of {MAX_FILE_COUNT} images. Split it.")
        return paths or list_images(root)

    def _get_method_name(self, pattern_name: str) -> str:
        """Return the file's stem. The suffix stays if the stem would merge its results with a real method's."""
        path = PurePosixPath(pattern_name)
        is_method_name = path.stem.lower() in ATTACKS or path.stem in self.scope.methods
        return path.name if is_method_name else path.stem
