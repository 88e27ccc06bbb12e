#!/bin/sh
# Installed in the environment's bin folder. Starts the browser that install_browser unpacked.
folder=$(dirname "$0")/../browser
triplet=$(uname -m)-linux-gnu
export LD_LIBRARY_PATH="$folder/usr/lib/$triplet:$folder/lib/$triplet"
LD_LIBRARY_PATH="$LD_LIBRARY_PATH:$folder/usr/lib/$triplet/pulseaudio:$folder/usr/lib/chromium"
# Without a system's own settings, fonts are those that came with it.
[ -d /etc/fonts ] || export FONTCONFIG_PATH="$folder/etc/fonts" XDG_DATA_HOME="$folder/usr/share"
exec "$folder/usr/lib/chromium/chromium-headless-shell" "$@"
