"""The password of the server that `grpoflow up` starts, and how Prefect's own command gets it."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect.context import get_settings_context
from prefect.settings import PREFECT_API_AUTH_STRING, get_current_settings, load_profiles, save_profiles
from prefect.settings.profiles import update_current_profile

from checkpoints.files import write_whole

FILE_NAME = "grpoflow-password"


def new_password() -> str:
    return f"grpoflow:{secrets.token_urlsafe(24)}"


def lasting_password(home: Path) -> tuple[str, Path | None]:
    """The one that the user has set for a server, or else our own with its file. A browser can then remember it."""
    if chosen := get_current_settings().server.api.auth_string:
        return chosen.get_secret_value(), None
    if not (file := home / FILE_NAME).exists():
        write_whole(file, new_password() + "\n", private=True)
    if not (password := file.read_text(encoding="utf-8").strip()):
        write_whole(file, (password := new_password()) + "\n", private=True)
    return password, file


@contextmanager
def lent_to_the_profile(password: str, api_url: str) -> Iterator[bool]:
    """Yields whether Prefect's command has the password. It is never put in the way of another server's."""
    settings, profile = get_current_settings(), get_settings_context().profile.name
    known = settings.api.auth_string.get_secret_value() if settings.api.auth_string else None
    is_for_another = (settings.api.url or api_url).replace("localhost", "127.0.0.1").rstrip("/") != api_url
    if is_for_another or settings.api.key or known not in (None, password):
        yield False
        return
    assert settings.profiles_path
    settings.profiles_path.parent.mkdir(parents=True, exist_ok=True)
    settings.profiles_path.touch()
    settings.profiles_path.chmod(0o600)
    update_current_profile({PREFECT_API_AUTH_STRING: password})
    try:
        yield True
    finally:
        # What the user has put there stays. Ours may be left from a process that was killed.
        if known is None or settings.server.api.auth_string is None:
            profiles = load_profiles()
            profiles.update_profile(profile, {PREFECT_API_AUTH_STRING: None})
            save_profiles(profiles)
