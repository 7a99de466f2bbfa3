"""vLLM finds this through the entry point in stand_ins-0.dist-info."""


def platform():
    return "stand_in_platform.StandInPlatform"
