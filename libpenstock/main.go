// Libpenstock is Penstock as a C library. Its interface is penstock.h.
//
//	go build -buildmode=c-shared -o build/libpenstock.so ./libpenstock
package main

func main() {}
