"""vLLM finds this through the entry point in stand_ins-0.dist-info."""

import os


def platform():
    return "stand_in_platform.StandInPlatform" if os.environ.get("TRITON_INTERPRET") else None
