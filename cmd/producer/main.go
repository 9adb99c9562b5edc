// Command producer publishes a file, a pipe, a sensor or a test pattern as a stream.
package main

import "github.com/penstock-go/penstock/internal/cli"

func main() { cli.Main(cli.Producer()) }
