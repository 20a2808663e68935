# The API from which `src/progenitor.rs` generates its client. Use your own in its place.
openapi: 3.0.3
info: { title: Shop, version: "1" }
paths:
  /orders:
    post:
      operationId: create_order
      parameters:
        - { name: Idempotency-Key, in: header, schema: { type: string } }
      requestBody:
        required: true
        content:
          application/json:
            schema: { $ref: "#/components/schemas/Order" }
      responses:
        "201": { $ref: "#/components/responses/Order" }
  /orders/{id}:
    get:
      operationId: get_order
      parameters:
        - { name: id, in: path, required: true, schema: { type: string } }
      responses:
        "200": { $ref: "#/components/responses/Order" }
components:
  responses:
    Order:
      description: The order
      content:
        application/json:
          schema: { $ref: "#/components/schemas/Order" }
  schemas:
    Order:
      type: object
      required: [item]
      properties:
        item: { type: string }
