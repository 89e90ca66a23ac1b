# stretto_fetch_package(<name> <path> <sha256>) unpacks a source package or a wheel from PyPI, and sets
# <name>_SOURCE_DIR. For a build without a network, unpack the file and set FETCHCONTENT_SOURCE_DIR_<NAME>.

include_guard(GLOBAL)
include(FetchContent)

macro(stretto_fetch_package name path sha256)
  # CMake unpacks only the extensions that it knows, and a wheel is a zip file.
  get_filename_component(download_name ${path} NAME)
  string(REGEX REPLACE "\\.whl$" ".zip" download_name ${download_name})
  FetchContent_Declare(${name}
    URL https://files.pythonhosted.org/packages/${path}
    URL_HASH SHA256=${sha256}
    DOWNLOAD_NAME ${download_name}
    DOWNLOAD_EXTRACT_TIMESTAMP ON
    SOURCE_SUBDIR none)  # No such folder exists, which leaves a package's own build out.
  FetchContent_MakeAvailable(${name})
endmacro()
