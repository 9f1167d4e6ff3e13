"""Confines a worker before it touches a model: Landlock for files, seccomp for all the rest."""

import errno
import os
import resource
import socket
import stat
import sys
import sysconfig
import termios
from collections.abc import Iterable, Iterator
from fcntl import F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_GETFL, F_SETFD, F_SETFL
from pathlib import Path

# Patterns below the root. No whole /etc, /proc, /opt or /usr/local: keys are kept in such places.
_SYSTEM_FILES = """
    lib lib64 usr/lib usr/lib64 usr/local/lib usr/local/lib64 nix/store etc/ld.so.cache
    etc/localtime usr/share/zoneinfo dev/urandom proc/cpuinfo proc/meminfo proc/stat
    sys/devices/system sys/fs/cgroup sys/kernel/mm
"""
_GPU_FILES = """
    usr/share usr/local/cuda* usr/local/nvidia usr/local/share/vulkan opt/cuda opt/rocm* opt/amdgpu*
    etc/vulkan etc/glvnd etc/drirc etc/nvidia proc/driver proc/devices proc/modules proc/sys/vm
    sys/bus sys/class sys/dev sys/devices sys/module
"""
_GPU_DEVICES = "dev/nvidia* dev/dri dev/kfd dev/dxg dev/udmabuf dev/zero"

# Calls that reach only the process itself, its open files, or paths that Landlock rules on.
_CALLS = """
    read readv pread64 preadv preadv2 write writev pwrite64 pwritev lseek close dup dup2 dup3
    open openat stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2
    readlink readlinkat getdents64 getcwd mkdir mkdirat rmdir unlink unlinkat rename renameat
    renameat2 ftruncate fallocate fadvise64 fsync fdatasync sendfile copy_file_range umask
    pipe pipe2 eventfd2 memfd_create recvfrom recvmsg getsockname getsockopt shutdown
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    brk mmap munmap mremap mprotect madvise mincore msync mlock munlock membarrier
    mbind get_mempolicy set_mempolicy
    futex set_robust_list set_tid_address rseq prctl exit exit_group restart_syscall
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigtimedwait sigaltstack alarm getitimer setitimer
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times
    timerfd_create timerfd_settime
    getpid getppid gettid getuid geteuid getgid getegid getrandom getrusage getpriority getcpu
    uname sysinfo sched_yield sched_getaffinity sched_getparam sched_getscheduler
    sched_get_priority_max sched_get_priority_min
"""
# CUDA does not start without a listening Unix socket of its own. Nothing can be accepted on it.
_GPU_CALLS = "bind listen setsockopt sched_setaffinity"

_CLONE_THREAD = 0x10000
_F_ADD_SEALS = 1033  # Python defines it on Linux only.
# Not F_SETOWN, with which the kernel would signal another process.
_FILE_COMMANDS = (F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL, _F_ADD_SEALS)
_FILE_REQUESTS = (termios.FIONREAD, termios.FIONBIO, termios.FIOCLEX, termios.FIONCLEX)
# The second byte of an ioctl request names its family. Drivers have families of their own, so a
# GPU worker is denied those of terminals, sockets and file systems, and gets the rest.
_GPU_REQUEST_FAMILIES = set(range(256)) - {0x54, 0x89, 0x58, 0x66, 0x94}


def confine(readable: Iterable[Path], writable: Iterable[Path], gpu: bool) -> list[str]:
    """Give up, for good, all but computing and these paths. Returns the protections in force.

    A folder is granted with all that lies below it, so name a model's files and not their folder,
    which may hold the key. Every path must exist. Python's library, the installed packages and the
    system's libraries stay readable.
    """
    if sys.platform != "linux":
        return []
    if len(list(Path("/proc/self/task").iterdir())) > 1:
        raise RuntimeError("A thread is running already, and the sandbox would not cover it.")
    # A core dump would put prompts on the disk in the clear.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The binding runs a program to find its library, which it cannot do under Landlock.
    has_seccomp = _finds_libseccomp()
    in_force = {
        "landlock": _restrict_files(readable, writable, gpu),
        "seccomp": has_seccomp and _restrict_calls(gpu),
    }
    return [name for name, holds in in_force.items() if holds]


def _restrict_files(readable: Iterable[Path], writable: Iterable[Path], gpu: bool) -> bool:
    from landlock import FSAccess, Ruleset, SyscallError

    try:
        ruleset = Ruleset()
    except (SyscallError, ValueError):  # The second while it words the first, on some kernels.
        return False

    def allow(paths: Iterable[Path], rights: int) -> None:
        for path in paths:
            possible = FSAccess.all() if stat.S_ISDIR(path.stat().st_mode) else FSAccess.all_file()
            ruleset.allow(path, rules=rights & possible)

    read = FSAccess.READ_FILE | FSAccess.READ_DIR
    write = read | FSAccess.WRITE_FILE | FSAccess.TRUNCATE
    manage = FSAccess.MAKE_REG | FSAccess.MAKE_DIR | FSAccess.REMOVE_FILE | FSAccess.REMOVE_DIR
    allow([*readable, *_program_folders(), *_existing(_SYSTEM_FILES), _pinned("/proc/self")], read)
    allow(writable, write | manage | FSAccess.REFER)
    allow([Path(os.devnull)], write)
    if gpu:
        allow(_existing(_GPU_FILES), read)
        allow(_existing(_GPU_DEVICES), write | FSAccess.IOCTL_DEV)
        allow([Path("/dev")], FSAccess.READ_DIR)
        # CUDA names its threads through /proc, and fails if it cannot.
        allow([_pinned("/proc/self/task")], write)
    ruleset.apply()
    return True


def _program_folders() -> Iterator[Path]:
    """Not all of `sys.path`: it may hold the working folder, or a checkout with a key in it."""
    folders = [
        Path(__file__).parents[1],
        Path(sysconfig.get_path("stdlib")),
        Path(sys.base_prefix, sys.platlibdir),
        *(Path(entry) for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))),
        *map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)),
    ]
    return (folder for folder in folders if folder.is_absolute() and os.access(folder, os.X_OK))


def _existing(patterns: str) -> Iterator[Path]:
    for pattern in patterns.split():
        for path in Path("/").glob(pattern):
            if path.exists():
                yield _pinned(str(path)) if pattern.startswith("proc/") else path


def _pinned(path: str) -> Path:
    """A rule holds for an inode, and /proc makes a new one for an entry that nobody holds open."""
    os.open(path, os.O_PATH)
    return Path(path)


def _finds_libseccomp() -> bool:
    try:
        import pyseccomp  # noqa: F401
    except RuntimeError:
        return False
    return True


def _restrict_calls(gpu: bool) -> bool:
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg, SyscallFilter

    # "Not implemented" makes the C library fall back from a newer call to one listed here. So
    # threads start by clone, whose flags a filter can read, and not by clone3.
    allowed = SyscallFilter(ERRNO(errno.ENOSYS))
    for call in _CALLS.split():
        allowed.add_rule(ALLOW, call)
    allowed.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    for call in ("kill", "tgkill"):
        allowed.add_rule(ALLOW, call, Arg(0, EQ, os.getpid()))
    for call in ("prlimit64", "sched_setaffinity"):
        allowed.add_rule(ALLOW, call, Arg(0, EQ, 0))
    allowed.add_rule(ALLOW, "setpriority", Arg(0, EQ, os.PRIO_PROCESS), Arg(1, EQ, 0))
    allowed.add_rule(ALLOW, "socketpair", Arg(0, EQ, socket.AF_UNIX))
    allowed.add_rule(ALLOW, "sendto", Arg(4, EQ, 0))  # With no address.
    for command in _FILE_COMMANDS:
        allowed.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    for request in _FILE_REQUESTS:
        allowed.add_rule(ALLOW, "ioctl", Arg(1, EQ, request))
    if gpu:
        for call in _GPU_CALLS.split():
            allowed.add_rule(ALLOW, call)
        for family in _GPU_REQUEST_FAMILIES:
            allowed.add_rule(ALLOW, "ioctl", Arg(1, MASKED_EQ, 0xFF00, family << 8))
        allowed.add_rule(ALLOW, "socket", Arg(0, EQ, socket.AF_UNIX))
        # CUDA looks for its multi-process daemon, and goes on when the socket is not there.
        allowed.add_rule(ERRNO(errno.ENOENT), "connect")
    try:
        allowed.load()
    except OSError:
        return False
    return True
