"""Small things that all packages build on: checks, errors, seeding, trees and state."""
