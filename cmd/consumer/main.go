// Command consumer takes a stream's frames, and writes, processes or verifies them.
package main

import "github.com/penstock-go/penstock/internal/cli"

func main() { cli.Main(cli.Consumer()) }
