"""What a checked script gets in the place of any logger that it makes."""

from .life import Life


class Nothing:
    """Takes whatever a script does with a logger or its experiment."""

    def __getattr__(self, name: str) -> "Nothing":
        if name.startswith("_"):  # pickle, copy and the like ask for such names
            raise AttributeError(name)
        return Nothing()

    def __call__(self, *args: object, **kwargs: object) -> "Nothing":
        return Nothing()

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __getitem__(self, key: object) -> "Nothing":
        if isinstance(key, int):  # or a loop over it would never end
            raise IndexError(key)
        return Nothing()

    def __str__(self) -> str:
        return "check"

    def __fspath__(self) -> str:
        return str(Life.current().root)


class SilentLogger(Nothing):
    name, version = "check", 0

    def __init__(self) -> None:
        self.save_dir = self.root_dir = self.log_dir = self.__fspath__()
