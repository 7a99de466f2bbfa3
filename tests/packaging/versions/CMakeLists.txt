# The version that a project asks for is a minimum.
cmake_minimum_required(VERSION 3.20...3.31)
project(versions LANGUAGES CXX)

find_package(tileattn 0.0.1 REQUIRED)

find_package(tileattn ${tileattn_VERSION}.1 QUIET)
if(tileattn_FOUND)
  message(SEND_ERROR "tileattn ${tileattn_VERSION} was taken for a later version")
endif()
