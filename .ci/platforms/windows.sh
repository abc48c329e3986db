#!/usr/bin/env bash
# conda-forge's Python for Windows, under Debian's wine.
source "$(dirname "$0")/common.sh"

set_up() {
    install_debian wine wine64 binutils
    local python=$work/python-for-windows
    [ -e "$python/python.exe" ] || micromamba create --yes --quiet --prefix "$python" --platform win-64 \
        --override-channels --channel conda-forge "python=$(python_version)"
    install_dependencies "$python/Lib/site-packages" windows "$(python_version)"
    echo "Z:$work/package" >"$python/Lib/site-packages/tightrope.pth"

    # Wine 8 lacks a function that _wmi calls, which Python can do without, and a library from which Rust's extensions
    # take random numbers. The one that is made here passes that call on to an older one.
    rm -f "$python/DLLs/_wmi.pyd"
    printf '%s\n' "LIBRARY bcryptprimitives.dll" EXPORTS "ProcessPrng = advapi32.SystemFunction036" >"$work/random.def"
    as -o "$work/empty.o" </dev/null
    objcopy -O pe-x86-64 "$work/empty.o"
    ld -m i386pep --shared --entry 0 -o "$python/bcryptprimitives.dll" "$work/empty.o" "$work/random.def"

    cat >"$work/wine" <<END
#!/bin/sh
export WINEPREFIX="$work/prefix" WINEDEBUG=-all WINEPATH="Z:$python/Library/bin"
export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe,winemenubuilder.exe=;ucrtbase=n,b"
exec wine "\$@"
END
    printf '#!/bin/sh\nexec "%s" "%s" "$@"\n' "$work/wine" "$python/python.exe" >"$work/python"
    chmod +x "$work/wine" "$work/python"
    [ -e "$work/prefix/system.reg" ] || "$work/wine" winecfg -v win10
}

main "$@"
