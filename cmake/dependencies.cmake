# The libraries that several layers use. A layer finds those that only it needs.

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
