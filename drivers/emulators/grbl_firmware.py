"""What each emulated GRBL firmware prints, and its default settings."""

from dataclasses import dataclass

TRAVEL, PULL_OFF, STEPS_PER_UNIT = 180.0, 1.0, 250.0
FLUIDNC_BOOT_LOG = ("[MSG:INFO: FluidNC v3.7.8 https://github.com/bdring/FluidNC]", "[MSG:INFO: Connecting.]")
FLUIDNC_SETTING_NUMBERS = {"$/STEPPING/IDLE_MS": 1}


@dataclass(frozen=True)
class FirmwareProfile:
    letters: str
    banner: str
    build_info: tuple[str, ...]


FIRMWARE_PROFILES = {
    "grbl": FirmwareProfile("XYZ", "Grbl 1.1h ['$' for help]", ("[VER:1.1h.20190830:]", "[OPT:V,15,128]")),
    "grblhal": FirmwareProfile(
        "XYZA",
        "GrblHAL 1.1f ['$' or '$HELP' for help]",
        ("[VER:1.1f.20261215:]", "[OPT:VNMSL,100,1024,4,0]", "[FIRMWARE:grblHAL]"),
    ),
    "fluidnc": FirmwareProfile(
        "XYZA", "Grbl 3.7 [FluidNC v3.7.8 (wifi) '$' for help]", ("[VER:3.7 FluidNC v3.7.8:]", "[OPT:PHS]")
    ),
}


def create_default_settings(firmware: str) -> dict[int, float | str]:
    """Homing and soft limits are enabled. $1 has its stock value, which releases the motors after each move."""
    settings: dict[int, float | str] = {1: 25, 10: 1, 13: 0, 20: 1, 22: 1, 23: 0, 27: PULL_OFF}
    for first_number, value in ((100, STEPS_PER_UNIT), (110, 30_000), (120, 1000), (130, TRAVEL)):
        settings |= {first_number + index: value for index in range(len(FIRMWARE_PROFILES[firmware].letters))}
    if firmware == "grblhal":  # The default homing cycle is Z, then X and Y. It leaves out A.
        settings |= {44: 4, 45: 3, 46: 0, 376: 1, 481: 0, 701: 0}
    return settings
