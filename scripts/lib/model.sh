# shellcheck shell=bash
# The model that the demo and the model's tests run. Source setup.sh first.

# Exports KVFERRY_MODEL_DIR, downloading SmolLM2 under $CACHE unless that already names a folder.
need_model() {
  if [[ -z ${KVFERRY_MODEL_DIR:-} ]]; then
    local name=SmolLM2-135M-Instruct file
    local folder=$CACHE/models/$name url=https://huggingface.co/HuggingFaceTB/$name/resolve/main
    mkdir -p "$folder" || return
    for file in config.json tokenizer_config.json tokenizer.json model.safetensors; do
      [[ -f $folder/$file ]] && continue
      need_packages curl ca-certificates || return
      echo "Downloading $name/$file" >&2
      if ! download_whole "$url/$file" "$folder/$file"; then
        echo "Cannot download $url/$file. Try again, or set KVFERRY_MODEL_DIR to a copy." >&2
        return 1
      fi
    done
    KVFERRY_MODEL_DIR=$folder
  fi
  export KVFERRY_MODEL_DIR
}

# download_whole URL FILE: FILE appears only once it is complete.
download_whole() (
  partial=$2.$BASHPID.partial
  trap 'rm -f "$partial"' EXIT
  curl --fail --location --retry 3 --progress-bar --output "$partial" "$1" && mv "$partial" "$2"
)
